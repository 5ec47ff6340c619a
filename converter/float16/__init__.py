"""What float16 does to a model on given inputs, and moving scales so that its values fit."""
