"""What SUPE and SPiRL share: the loop, the replay buffer, skill execution and the SAC core."""
