"""From the images and videos of a call to images, on the caller's thread."""
