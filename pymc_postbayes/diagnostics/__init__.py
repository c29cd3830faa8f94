"""Reading results: scores, influence, outliers, and the tables and plots that show them."""
