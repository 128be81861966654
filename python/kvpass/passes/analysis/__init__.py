"""What passes find out about the IR, and the matchers that they share."""
