"""Runs schedules: autograd, and the executors."""
