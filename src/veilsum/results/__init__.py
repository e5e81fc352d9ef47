"""Result classes, their structured tables, and renderers for text, CSV, HTML and plots."""
