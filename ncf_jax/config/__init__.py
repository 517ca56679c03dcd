"""Settings, each declared once: its flag, help, checks and saved form follow from that."""
