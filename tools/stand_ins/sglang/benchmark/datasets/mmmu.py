"""SGLang's benchmark client imports this data set, which needs the `datasets` package."""

MMMUDataset = None
