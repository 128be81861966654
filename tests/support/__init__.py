"""What the tests share: tiny models, their references, and ways to run the tools."""
