"""What operators read, shared by the commands and the pages: health, why-not and overviews."""
