-- Returns the summary of the journal's head, or nothing if there is no journal.

local head = load_head()
return head.expires > 0 and summary(head)
