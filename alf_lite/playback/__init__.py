"""Playing a trained policy: in a window, to video, or to trajectory files."""
