"""What should be running, what is, and the loop that closes the gap."""
