-- What a database defines beside its tables, leaving out what extensions brought.
SELECT o.kind, n.nspname AS schema, o.name
FROM (
    SELECT CASE relkind WHEN 'v' THEN 'view' WHEN 'm' THEN 'materialized view'
        ELSE 'foreign table' END, relnamespace, relname::text, oid
    FROM pg_class WHERE relkind IN ('v', 'm', 'f') AND NOT relispartition
  UNION ALL
    SELECT 'sequence', relnamespace, relname, c.oid FROM pg_class c
    WHERE relkind = 'S' AND NOT EXISTS (
        SELECT FROM pg_depend WHERE (refobjid = c.oid AND classid = 'pg_attrdef'::regclass)
            OR (objid = c.oid AND deptype = 'i'))
  UNION ALL
    SELECT 'routine', pronamespace, proname, oid FROM pg_proc
  UNION ALL
    SELECT CASE typtype WHEN 'e' THEN 'list of enum labels' ELSE 'rules of a domain' END,
        typnamespace, typname, oid
    FROM pg_type WHERE typtype IN ('e', 'd')
  UNION ALL
    SELECT part.kind, c.relnamespace, c.relname || ': ' || part.name, c.oid
    FROM (
        SELECT 'trigger', tgrelid, tgname FROM pg_trigger WHERE NOT tgisinternal AND tgparentid = 0
        UNION ALL SELECT 'rule', ev_class, rulename FROM pg_rewrite WHERE rulename <> '_RETURN'
        UNION ALL SELECT 'row security policy', polrelid, polname FROM pg_policy
        UNION ALL SELECT 'foreign key that is NOT VALID', conrelid, conname FROM pg_constraint
            WHERE contype = 'f' AND NOT convalidated
        UNION ALL SELECT 'foreign key of one partition', conrelid, conname
            FROM pg_constraint k JOIN pg_class p ON p.oid = conrelid
            WHERE contype = 'f' AND conparentid = 0 AND p.relispartition
        UNION ALL SELECT 'inheritance; each table keeps its own rows', inhparent, p.relname
            FROM pg_inherits JOIN pg_class p ON p.oid = inhrelid WHERE NOT p.relispartition
    ) part(kind, owner, name) JOIN pg_class c ON c.oid = part.owner
) o(kind, namespace, name, oid)
JOIN pg_namespace n ON n.oid = o.namespace
WHERE n.nspname !~ '^(pg_|information_schema$)'
    AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = o.oid AND deptype = 'e')
ORDER BY 1, 2, 3
