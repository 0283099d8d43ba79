"""The shapes of data: nests, specs, time steps and mirror maps."""
