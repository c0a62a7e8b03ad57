"""Between text and token ids: the tokenizer, stop strings, grammars and tool calls."""
