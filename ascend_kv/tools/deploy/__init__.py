"""From one topology file to the scripts and manifests of a fleet. The manual is docs/deployment.md."""
