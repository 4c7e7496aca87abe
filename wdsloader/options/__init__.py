"""The loader's options, checked alone and against each other."""
