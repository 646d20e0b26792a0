"""What `MMMLoss` is made of."""
