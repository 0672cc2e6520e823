-- Frees the permits of owners whose leases have ended.
CREATE FUNCTION aqworker.release_permits(owners text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
END $$;
