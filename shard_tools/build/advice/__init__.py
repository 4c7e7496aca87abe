"""Why `build` stops, and the commands with which to go on."""
