"""The checks of `satlab doctor`: whether this machine is ready to train."""
