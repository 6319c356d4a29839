"""The notebook's side of moving variables: a cell becomes a payload, and a reply becomes names."""
