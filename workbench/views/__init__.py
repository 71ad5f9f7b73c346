"""Reports as text, HTML and Plotly figures."""
