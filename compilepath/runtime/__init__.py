"""What happens on every step."""
