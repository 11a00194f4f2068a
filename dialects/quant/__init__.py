"""The quant dialect: four ops that spell every format and every kind of scale."""
