"""Starting and ending a job: the launcher, the device, the rendezvous and the exit."""
