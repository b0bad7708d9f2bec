"""What is learned from judged rollouts: the methods, the shield, and the supervised steps before step 1."""
