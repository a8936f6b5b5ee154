"""What a decode step costs."""
