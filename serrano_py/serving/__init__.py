"""The scheduler, and the operators that it runs on their own tensors."""
