"""The forms that a log comes in. Each becomes a `Table`, and nothing after that knows which it was."""
