# The cross-entropy of the next token.
name: next_token
