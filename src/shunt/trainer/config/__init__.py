"""Settings. Users see one flat list of keys, and each part of Shunt takes only its own section of it."""
