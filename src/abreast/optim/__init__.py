"""A prepared optimizer's step: plain, fused or sharded, and clipping before it."""
