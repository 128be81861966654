"""`kvpass serve`: OpenAI's HTTP API, as a client of the scheduler."""
