-- Returns {key, message} for a page of the jobs with a label.
-- ARGV: the label, the most jobs

return page_of(labelled(ARGV[1], '', ARGV[2]))
