"""Between text and tokens: the tokenizer, the chat template, images, and the reading of answers."""
