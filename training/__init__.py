"""Running training graphs: `Trainer`, and the models that it derives from one."""
