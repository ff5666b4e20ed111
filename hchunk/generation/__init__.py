"""Text from a trained model. Both kinds of arm take bytes and give bytes, whatever units they read."""
