"""Looking after archives and their manifests: what the commands do, without their printing."""
