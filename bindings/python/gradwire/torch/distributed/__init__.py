"""The backend of torch.distributed, and the communication hook for DDP."""
