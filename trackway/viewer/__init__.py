"""`trackway view`: a local web page that plays a dataset's episodes and saves edits to them."""
