"""What rides on dispatch keys: autograd, autocast and modes."""
