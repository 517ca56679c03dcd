"""The formats that data comes in. `dispatch` opens any of them as a `Table`."""
