"""Another server's models, reached over gRPC and served as if they were our own."""
