"""The errors that users get, and the checks of their values that raise them."""
