"""What every other folder needs: errors, limits, files, forks, and open extents."""
