"""Reading results: tables and plots that set fits side by side."""
