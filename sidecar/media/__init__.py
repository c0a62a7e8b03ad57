"""From the images and videos of a call to pictures, on the caller's thread."""
