"""What every agent is made of: its card, its context, its tools and the one way to call them."""
