"""The shunt command."""
