"""Having this file also makes pytest put its folder, with `data_helpers`, on the path."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Or its import asks the network for a newer version.
