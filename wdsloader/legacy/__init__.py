"""Turns what earlier releases stored into the present form, when it is opened."""
