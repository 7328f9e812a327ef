"""Half precision written into a graph's types, and the nodes that stay in fp32."""
