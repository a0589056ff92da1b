"""Describes and prepares the tensors that go into a model and come out of it."""
