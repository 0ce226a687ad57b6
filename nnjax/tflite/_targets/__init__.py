"""What each runtime computes rightly, and the passes that write a file in those forms."""
